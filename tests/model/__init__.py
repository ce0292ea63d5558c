"""Random sequences of operations, applied to the product and to a naive model that is written from the manual."""
