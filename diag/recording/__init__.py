"""Runs the user's code and saves evidence. Judges nothing.

The modules here, parent/ and simulator/ never import torch. The other folders run beside the user's model, and may.
"""
