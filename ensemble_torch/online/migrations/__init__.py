"""All that serves only saved agents of earlier format versions."""
