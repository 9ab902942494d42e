"""The folder that a rank starts in. It must hold nothing that could shadow a module."""
