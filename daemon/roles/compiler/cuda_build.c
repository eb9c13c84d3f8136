#include "daemon/roles/compiler/cuda_build.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "daemon/roles/compiler/parameter_names.h"
#include "daemon/roles/compiler/ptx_parameters.h"

/*
 * printf passes its arguments in a stack frame, and a call of it or of assert can cause spills. The
 * limit on local memory is for the kernel's own work, which only a build without them can measure.
 */
static void measure_without_debugging(const Ovd__Compile *job, struct footprint *footprint)
{
    struct toolchain_output *quiet = alloc_zeroed(1, sizeof *quiet);
    struct error ignored;
    struct cubin cubin;

    if (!toolchain_compile_cuda(job, TOOLCHAIN_WITHOUT_DEBUGGING, quiet, &ignored) &&
        !cubin_open(&cubin, quiet->code, quiet->size, &ignored)) {
        uint32_t calls = footprint->calls;

        *footprint = footprint_measure(&cubin, quiet->log);
        footprint->calls = calls;
    }
    free(quiet->code);
    free(quiet->ptx);
    free(quiet);
}

static struct signature read_signature(const Ovd__Compile *job, size_t launch,
                                       const struct cubin *cubin,
                                       const struct toolchain_output *output)
{
    const char *name = job->kernels[launch];
    struct signature signature = {SIGNATURE_NO_KERNEL};
    struct cubin_kernel kernel;
    size_t cursor = 0;

    do {
        if (!cubin_next_kernel(cubin, &cursor, &kernel))
            return signature;
    } while (strcmp(kernel.name, name) != 0);
    signature.state = kernel.parameters_known ? SIGNATURE_KNOWN : SIGNATURE_UNKNOWN;
    signature.count = kernel.parameter_count;
    for (size_t i = 0; i < SIGNATURE_MAX_PARAMETERS; i++) {
        signature.parameters[i].bytes = kernel.parameter_bytes[i];
        signature.parameters[i].kind = output->parameter_kinds[launch][i];
    }
    if (output->ptx)
        ptx_parameters_read(output->ptx, name, &signature);
    if (!job->prebuilt)
        parameter_names_find(job, name, &signature);
    return signature;
}

int cuda_build(const Ovd__Compile *job, struct toolchain_output *output,
               struct footprint *footprint, struct error *err)
{
    _Static_assert(CUBIN_MAX_PARAMETERS >= SIGNATURE_MAX_PARAMETERS, "each has its size");
    struct cubin cubin;
    int rc = job->prebuilt ? toolchain_take_prebuilt(job, output, err)
                           : toolchain_compile_cuda(job, TOOLCHAIN_AS_WRITTEN, output, err);

    if (rc)
        return rc;
    if (cubin_open(&cubin, output->code, output->size, err))
        return error_set(err, ERR_INVALID, "%s %s", job->source, err->message);
    *footprint = footprint_measure(&cubin, output->log);
    if (!job->prebuilt && footprint->calls && (footprint->stack_bytes || footprint->spill_bytes))
        measure_without_debugging(job, footprint);
    for (size_t i = 0; i < job->n_kernels; i++)
        footprint->signatures[i] = read_signature(job, i, &cubin, output);
    return 0;
}
