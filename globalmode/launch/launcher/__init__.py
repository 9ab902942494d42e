"""The process that the user started. It begins in `supervise.launch`."""
