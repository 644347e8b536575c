"""Encoders turn problems into Data A and Data B. There is one class for each kind of input, behind one interface."""
