"""Reference recipes for safetrain. They use only its public API."""
