"""Zero-shot and few-shot evaluation of a trained model on templated questions."""
