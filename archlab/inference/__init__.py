"""Loading a trained model, verifying it, and generating or scoring with it."""
