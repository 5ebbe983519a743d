"""Model compression, and export to formats that run without archlab."""
