#pragma once

// The simulator attributes its counts to the NVTX ranges that are open.

#define NVTX_VERSION 3

void nvtxRangePushA(const char* name);
void nvtxRangePop();
