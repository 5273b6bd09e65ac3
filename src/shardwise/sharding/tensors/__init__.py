"""The tensors that a script holds. Each means the whole tensor, whatever part of it this rank has."""
