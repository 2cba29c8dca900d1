"""Carrying networks over to the inputs that an edited chain gives them.

The trainer keeps a ``Window`` of raw steps, back to the start of a whole episode in each env, up to
4,096 for each and 16 million numbers in all. A resumed run first plays the episodes that it lacks.
Statistics that are new, or whose inputs have changed, are learned from these steps. Both chains
then run over them, frozen, without their ``TrainingOnly`` parts and with the same random numbers.
They also run over made-up steps in which everything varies, which tell apart inputs that the real
ones do not.

For each old input, the fold looks for one new input that equals it up to a scale and an offset.
Only the inputs that are left get least squares, because stacked frames are nearly collinear. That
map goes into the first layers, and Adam's moments follow. A first layer cannot take up an offset if
it has no bias or pads with zeros, which then counts as a loss. The heads of the default actor
follow actions that are scaled, shifted or reordered in the same way.

What a fold loses is distilled, unless its KL is below 0.001 and its critic is as close: then it is
only measured. Where no fold can be made, as for another image size, the student has new weights.
"""

__all__: list[str] = []
