"""The console: static files that call the REST API, and the routes that serve them and sign in."""
