// rms_norm with each row held in registers, so that x is read once and y written once.
//
// A row has N elements. DTYPE is x's dtype, OUT_DTYPE y's, and WEIGHT the weight's or 0. OFFSET
// says that weight_offset is not zero, and ROUND is round_before_weight. Nothing here depends on
// the number of rows, so neither do a row's bits.
#if SHORT
#include "short_rows.cuh"
#else
#include "packed_rows.cuh"
#endif
