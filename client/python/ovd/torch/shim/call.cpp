#include "call.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <unistd.h>

#include <chrono>

#include "progress.h"
#include "python.h"
#include "steps.h"
#include "streams.h"

namespace shim
{

/* Only a wait for a verdict takes this long: libovd gives up on a silent daemon within seconds. */
constexpr int CALL_TIMEOUT_MS = 1800000;

/* With no more time than this left, libovd stops waiting for a verdict. */
constexpr int LEAST_TIMEOUT_MS = 500;

/* libovd has waited about this long when it first calls back. No call reads the clock sooner. */
constexpr std::chrono::milliseconds FIRST_WAIT_SLICE(1500);

static int dtype_of(at::ScalarType dtype)
{
    switch (dtype) {
    case at::kFloat:
        return OVD_F32;
    case at::kHalf:
        return OVD_F16;
    case at::kBFloat16:
        return OVD_BF16;
    case at::kInt:
        return OVD_I32;
    case at::kFloat8_e4m3fn:
        return OVD_E4M3;
    default:
        return 0;
    }
}

void Call::add(const char *name, const void *data, at::ScalarType dtype, at::IntArrayRef sizes,
               const int64_t *strides)
{
    int number = dtype_of(dtype);

    TORCH_INTERNAL_ASSERT(view_count_ < MAX_TENSORS);
    if (obstacle_.empty() && !number)
        obstacle_ = c10::str("tensor '", name, "' has the dtype ", dtype, ", which ovd lacks");
    if (obstacle_.empty() && sizes.size() > OVD_MAX_RANK)
        obstacle_ = c10::str("tensor '", name, "' has over ", OVD_MAX_RANK, " dimensions");
    outputs_[view_count_].tensor = nullptr;
    views_[view_count_++] = {name,
                             const_cast<void *>(data),
                             static_cast<ovd_dtype>(number),
                             static_cast<int>(sizes.size()),
                             sizes.data(),
                             strides};
}

void Call::add(const char *name, const at::Tensor &tensor, at::IntArrayRef sizes,
               const int64_t *strides)
{
    if (tensor.device() != device_)
        obstacle_ = c10::str("tensor '", name, "' is on ", tensor.device(), ": expected ", device_);
    add(name, tensor.const_data_ptr(), tensor.scalar_type(), sizes, strides);
}

void Call::tensor(const char *name, const at::Tensor &tensor)
{
    add(name, tensor, tensor.sizes(), tensor.strides().data());
}

void Call::tensor(const char *name, const at::Tensor &tensor, at::IntArrayRef sizes)
{
    add(name, tensor, sizes, nullptr);
}

void Call::tensor(const char *name, const Optional &tensor)
{
    if (is_given(tensor))
        this->tensor(name, *tensor);
}

void Call::output(const char *name, at::Tensor &tensor, at::ScalarType dtype, at::IntArrayRef sizes,
                  at::IntArrayRef seen, at::IntArrayRef strides)
{
    add(name, nullptr, dtype, seen, strides.empty() ? nullptr : strides.data());
    outputs_[view_count_ - 1] = {&tensor, dtype, sizes, strides};
}

void Call::scalar(const char *name, double value)
{
    TORCH_INTERNAL_ASSERT(scalar_count_ < MAX_SCALARS);
    scalars_[scalar_count_++] = {name, value};
}

void *Call::allocate(void *context, int index, uint64_t bytes) noexcept
{
    Call &call = *static_cast<Call *>(context);
    at::TensorOptions options(call.device_);

    try {
        if (index == OVD_WORKSPACE) {
            call.workspace_ = at::empty({static_cast<int64_t>(bytes)}, options.dtype(at::kByte));
            return call.workspace_.mutable_data_ptr();
        }

        const Output &output = call.outputs_[index];
        /* libovd also asks for an existing output that is empty, since its address is NULL. */
        if (!output.tensor)
            return nullptr;
        options = options.dtype(output.dtype);
        *output.tensor = output.strides.empty()
                             ? at::empty(output.sizes, options)
                             : at::empty_strided(output.sizes, output.strides, options);
        return output.tensor->mutable_data_ptr();
    } catch (...) {
        call.thrown_ = std::current_exception();
        return nullptr;
    }
}

int Call::may_load(void *context) noexcept
{
    at::Device device = static_cast<Call *>(context)->device_;

    try {
        return !device.is_cuda() || streams::are_others_idle(device);
    } catch (const std::exception &) {
        return 0;
    }
}

uint32_t Call::sample(void *context, const char *class_id, uint32_t calls) noexcept
{
    Call &call = *static_cast<Call *>(context);

    for (size_t i = 0; i < call.view_count_; i++) {
        const at::Tensor *output = call.outputs_[i].tensor;

        if (output && output->defined())
            call.views_[i].data = output->mutable_data_ptr();
    }
    return audit::offer(call.tally_.op, class_id, calls, call.device_,
                        {call.views_, call.view_count_}, {call.scalars_, call.scalar_count_},
                        call.audit_);
}

/* Ctrl-C ends a wait. Checking for it clears the flag, so set that again for Python to raise. */
static int is_interrupted()
{
    /* Python handles signals only in the main thread. */
    if (gettid() != getpid())
        return 0;

    python::Gil gil;
    int interrupted = PyOS_InterruptOccurred();

    if (interrupted)
        PyErr_SetInterrupt();
    return interrupted;
}

int Call::while_waiting(void *context) noexcept
{
    Call &call = *static_cast<Call *>(context);
    auto now = std::chrono::steady_clock::now();

    if (call.wait_began_ == decltype(now)())
        call.wait_began_ = now - FIRST_WAIT_SLICE;
    progress::show(call.tally_.op, std::chrono::duration<double>(now - call.wait_began_).count());
    return is_interrupted();
}

/* Under warm() a call waits for its verdict, so that the backward pass is that of a served call. */
static int dispatch_while_warming(ovd_call &call, int64_t left_ms, ovd_call_result &result)
{
    auto start = std::chrono::steady_clock::now();

    call.flags |= OVD_CALL_WAIT;

    int timeout_ms = static_cast<int>(std::min<int64_t>(left_ms, CALL_TIMEOUT_MS));
    int rc = ovd_dispatch(session_client(), &call, timeout_ms + LEAST_TIMEOUT_MS, &result);
    session_warming().left_us -=
        (std::chrono::steady_clock::now() - start) / std::chrono::microseconds(1);
    return rc;
}

int Call::dispatch(uint64_t flags, const char *unwanted, ovd_call_result &result)
{
    bool deterministic = at::globalContext().deterministicAlgorithms();
    steps::CallStep call_step = steps::of_call(deterministic);
    ovd_call call = {
        sizeof call,    tally_.op,
        views_,         view_count_,
        scalars_,       scalar_count_,
        OVD_HOST,       nullptr,
        allocate,       this,
        unwanted,       flags | call_step.flags | (deterministic ? OVD_CALL_REPEATABLE : 0),
        call_step.step, may_load,
        while_waiting,  sample};
    int64_t warming_ms = session_warming().left_us.load(std::memory_order_relaxed) / 1000;
    c10::OptionalDeviceGuard guard;

    if (device_.is_cuda()) {
        guard.reset_device(device_);
        call.gpu = static_cast<unsigned char>(device_.index());
        call.stream = streams::current(device_);
    }
    result.size = sizeof result;

    int rc = warming_ms > 0 && !deterministic
                 ? dispatch_while_warming(call, warming_ms, result)
                 : ovd_dispatch(session_client(), &call, CALL_TIMEOUT_MS, &result);
    progress::clear();
    if (audit::Handle begun = std::move(audit_); begun && !rc)
        audit::finish(std::move(begun));
    if (!rc)
        session_record(tally_, result, deterministic);
    else
        obstacle_ = ovd_last_error();
    if (!rc && call.step && !deterministic)
        steps::after_call(result.flags & OVD_RESULT_OUTDATED);
    if (rc == OVD_ERR_DEVICE)
        session_report_faults();
    return rc;
}

/*
 * Leaves the call to PyTorch, even after running out of memory. Its kernel may need no workspace,
 * and if it runs out too, it raises its own error.
 */
bool Call::leave_after_error()
{
    session_record_error(tally_, obstacle_.c_str());
    workspace_.reset();
    for (size_t i = 0; i < view_count_; i++) {
        if (outputs_[i].tensor)
            outputs_[i].tensor->reset();
    }
    return false;
}

bool Call::offer(const char *unwanted)
{
    ovd_call_result result;

    if (!obstacle_.empty()) {
        tally_.count(OVD_DECLINED, "", "unsupported");
        return false;
    }
    return dispatch(0, unwanted, result) ? leave_after_error() : result.route != OVD_DECLINED;
}

bool Call::offer_checked(const char *unwanted)
{
    ovd_call_result result;

    TORCH_CHECK_VALUE(obstacle_.empty(), "ovd: ", tally_.op, ": ", obstacle_);

    int rc = dispatch(OVD_CALL_CHECKED, unwanted, result);
    TORCH_CHECK_VALUE(rc != OVD_ERR_INVALID && rc != OVD_ERR_LIMIT, "ovd: ", tally_.op, ": ",
                      obstacle_);
    return rc ? leave_after_error() : result.route != OVD_DECLINED;
}

void Call::run()
{
    ovd_call_result result;

    TORCH_CHECK_VALUE(obstacle_.empty(), "ovd: ", tally_.op, ": ", obstacle_);

    int rc = dispatch(OVD_CALL_OR_REFERENCE, nullptr, result);
    if (thrown_)
        std::rethrow_exception(thrown_);
    if (!rc)
        return;

    std::string message = c10::str("ovd: ", tally_.op, ": ", obstacle_);
    TORCH_CHECK_VALUE(rc != OVD_ERR_INVALID && rc != OVD_ERR_LIMIT, message);
    TORCH_CHECK(false, message);
}

} // namespace shim
