"""The controller: pure scalar arithmetic from losses and gradient sums to a step size and a stop signal."""
