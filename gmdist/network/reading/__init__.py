"""Reading a user's torch model, and the laws that its factory uses, as layers."""
