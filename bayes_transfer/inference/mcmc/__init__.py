"""Hamiltonian Monte Carlo on a compiled model: its coordinates, kernels and chains."""
