"""What hides a site's reply from the server."""
