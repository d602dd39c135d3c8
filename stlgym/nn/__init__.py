"""Plain torch modules: the STL gate and the prototype router."""
