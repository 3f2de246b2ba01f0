// Reads elements for arithmetic, as the type WIDE. For 64 bits, that needs the device's feature.

#include "elements.wgsl"

#if BYTES < 4
alias Number = Bits;
#define NUMBER(words, index) bitcast<WIDE>(LOAD(words, index))
#else
alias Number = WIDE;
#define NUMBER(numbers, index) numbers[index]
#endif
