#pragma once

// The simulator's counts go to whichever ranges are open.

#define NVTX_VERSION 3

void nvtxRangePushA(const char* name);
void nvtxRangePop();
