"""Stand-ins for the programs of the QAIRT SDK, which cannot be redistributed, and for a phone's DSP.

Each accepts only flags that the real one documents, and prints lines that real logs hold. DLCs, contexts,
FCBs, schematics and output tensors are real: the embedded libraries make them. Two things are not: the
formats of the encoded DLC and of the profiling log, which only these programs read, and the timings of a
"device", which are invented.
"""
