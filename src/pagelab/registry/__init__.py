"""The builds and clusters that pagelab knows, and which build each cluster gets."""
