"""Using a trained model: scoring, generating and plotting."""
