"""The interface of `torch.autograd`: `.backward()` on the tape, and derivatives that the user states."""
