"""What the ranks computed and sent: counted on each rank, then shown as a line or as a page."""
