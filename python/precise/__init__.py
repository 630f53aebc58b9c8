"""Fast, trustworthy mixed precision for custom PyTorch code."""
