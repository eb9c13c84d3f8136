// PTX for an mbarrier that another block of the cluster signals. The default scope is one block,
// so operations that cross blocks must name the cluster's.
//
// CLUSTER_WAIT qualifies a test_wait or try_wait, and CLUSTER_ACQUIRE follows it. The pair makes
// shared memory visible. CLUSTER_ARRIVE qualifies an arrival on another block's barrier, and orders
// nothing: the accesses that it reports must already be complete.
#pragma once

#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define CLUSTER_WAIT ".relaxed.cluster"
#define CLUSTER_ACQUIRE "fence.acquire.sync_restrict::shared::cluster.cluster;"
#define CLUSTER_ARRIVE ".relaxed.cluster"
#else
// Older compilers have only the forms that order global memory too. They are slower: each wait
// invalidates L1, and each arrival waits for the thread's stores to reach L2.
#define CLUSTER_WAIT ".acquire.cluster"
#define CLUSTER_ACQUIRE ""
#define CLUSTER_ARRIVE ".release.cluster"
#endif
