"""Inputs that jaxmv was not tuned on, through every interface."""
