"""Measure and assert the equivariance of any module."""
