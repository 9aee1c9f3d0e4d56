"""From a traced kernel to machine code: the LLVM printer, the JIT and its disk cache."""
