#include "daemon/roles/backend/cuda_blame.h"

/* These are given by number, as the driver may be newer than the toolkit's header. */
enum { ERROR_CALL_REQUIRES_NEWER_DRIVER = 36, ERROR_CONTAINED = 226, ERROR_KEY_ROTATION = 916 };

Ovd__ChildVerdict cuda_blame(CUresult result)
{
    switch ((int)result) {
    case CUDA_ERROR_OUT_OF_MEMORY:
        return OVD__CHILD_VERDICT__CHILD_REFUSED;
    /* The hardware. */
    case CUDA_ERROR_ECC_UNCORRECTABLE:
    case CUDA_ERROR_NVLINK_UNCORRECTABLE:
    case ERROR_CONTAINED:
    case CUDA_ERROR_EXTERNAL_DEVICE:
    case CUDA_ERROR_DEVICE_UNAVAILABLE:
    case CUDA_ERROR_NO_DEVICE:
    /* The driver and the system. */
    case CUDA_ERROR_DEINITIALIZED:
    case ERROR_CALL_REQUIRES_NEWER_DRIVER:
    case CUDA_ERROR_DEVICE_NOT_LICENSED:
    case CUDA_ERROR_OPERATING_SYSTEM:
    case CUDA_ERROR_SYSTEM_NOT_READY:
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
    case ERROR_KEY_ROTATION:
    case CUDA_ERROR_UNKNOWN:
    /* MPS, where another client may have been the cause. */
    case CUDA_ERROR_MPS_CONNECTION_FAILED:
    case CUDA_ERROR_MPS_RPC_FAILURE:
    case CUDA_ERROR_MPS_SERVER_NOT_READY:
    case CUDA_ERROR_MPS_MAX_CLIENTS_REACHED:
    case CUDA_ERROR_MPS_MAX_CONNECTIONS_REACHED:
    case CUDA_ERROR_MPS_CLIENT_TERMINATED:
        return OVD__CHILD_VERDICT__CHILD_BROKEN;
    default:
        return OVD__CHILD_VERDICT__CHILD_FAULT;
    }
}
