"""Adam and SOAP, with gradient clipping and target networks."""
