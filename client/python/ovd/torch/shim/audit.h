/*
 * Audits of leased native kernels, in the job. One never waits for the job's stream, changes its
 * results or fails it. After a mismatch, libovd has the daemon audit the class's calls itself.
 */
#pragma once

#include <ATen/core/Tensor.h>
#include <ovd.h>

#include <memory>

namespace shim::audit
{

/* An audit of one call. */
struct Audit;

struct Discard {
    void operator()(Audit *audit) const noexcept;
};

using Handle = std::unique_ptr<Audit, Discard>;

/*
 * For ovd_call.sample, so just before the kernel's launch. Sets `audit` if this call is to be
 * audited, and returns how many calls to skip. The call's tensors must all have their addresses.
 */
uint32_t offer(const char *op, const char *class_id, uint32_t calls, at::Device device,
               at::ArrayRef<ovd_view> views, at::ArrayRef<ovd_scalar> scalars,
               Handle &audit) noexcept;

/* Call this once the kernel has been launched. */
void finish(Handle audit) noexcept;

/* Reports the mismatches that the GPU has found so far. It does not wait for the rest. */
void collect() noexcept;

/* Warns once, whether this job or an earlier one found the mismatch. */
void warn_of_mismatch(const char *op);

/* For a new client: forgets the audits that are under way, and starts the schedule again. */
void reset(void (*warn)(const char *message));

} // namespace shim::audit
