"""Common operations that cache the terms which all Hessian products through them share."""
