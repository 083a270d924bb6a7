"""Models from timm, torchvision, Hugging Face, files and checkpoints, for export and wrap alike."""
