"""What the server and the workers share."""
