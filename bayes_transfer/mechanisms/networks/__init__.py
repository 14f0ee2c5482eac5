"""What a fit learns: the experts, the discriminator and the clusters of images."""
