/* Tells libovd when a thread is in a guarded kernel, so that it reports a hang or a crash. */
#pragma once

#include <ovd_guard.h>

#include <memory>
#include <utility>
#include <vector>

#include "session.h"

namespace shim::guard
{

/* A lease that may outlive its client, as an autograd graph may. */
class HeldLease
{
  public:
    explicit HeldLease(ovd_guard_lease *lease) : lease_(ovd_guard_hold(lease), ovd_guard_release)
    {
    }

    /* NULL after a fork or a connect(). */
    ovd_guard_lease *get() const
    {
        return epoch_ == session_epoch() ? lease_.get() : nullptr;
    }

  private:
    std::unique_ptr<ovd_guard_lease, decltype(&ovd_guard_release)> lease_;
    uint64_t epoch_ = session_epoch();
};

/*
 * The time that a thread spends in a kernel. It ends at close(), or else with this object. The
 * lease must be held for as long.
 */
class Visit
{
  public:
    Visit(ovd_guard_lease *lease, bool may_compile) : lease_(lease), may_compile_(may_compile)
    {
        open();
    }

    Visit(const Visit &) = delete;

    ~Visit()
    {
        close();
    }

    void open()
    {
        is_open_ = is_in_session();
        if (is_open_)
            launch_ = ovd_guard_enter(session_client(), lease_, may_compile_);
    }

    /* Gives whether it was open. */
    bool close()
    {
        bool was_open = std::exchange(is_open_, false) && is_in_session();

        if (was_open)
            ovd_guard_leave(lease_, launch_);
        return was_open;
    }

    /* False after a fork or a connect(). */
    bool is_in_session() const
    {
        return epoch_ == session_epoch();
    }

  private:
    ovd_guard_lease *lease_;
    bool may_compile_;
    uint64_t epoch_ = session_epoch();
    ovd_guard_launch launch_{};
    bool is_open_ = false;
};

/* A thread's visit to a forward pass. It nests, since a kernel may call another guard. */
struct ForwardVisit : Visit {
    ForwardVisit(ovd_guard_lease *lease, bool may_compile)
        : Visit(lease, may_compile), outer(std::exchange(innermost, this))
    {
    }

    ~ForwardVisit()
    {
        innermost = outer;
    }

    static inline thread_local ForwardVisit *innermost;
    ForwardVisit *outer;
};

/* A thread's visit to a node of a backward pass, which may outlive the node. */
struct NodeVisit : HeldLease, Visit {
    NodeVisit(ovd_guard_lease *lease, bool may_compile)
        : HeldLease(lease), Visit(lease, may_compile)
    {
    }
};

inline thread_local std::weak_ptr<Visit> node_visit;

/*
 * Suspends this thread's visits. A guard that is called inside another's kernel may wait for its
 * verdict or be audited, and that time must not count as a hang of the outer kernel.
 */
class Pause
{
  public:
    Pause() : node_(node_visit.lock())
    {
        for (ForwardVisit *each = ForwardVisit::innermost; each; each = each->outer)
            suspend(each);
        if (node_)
            suspend(node_.get());
    }

    Pause(const Pause &) = delete;

    ~Pause()
    {
        for (auto each = suspended_.rbegin(); each != suspended_.rend(); ++each)
            (*each)->open();
    }

  private:
    void suspend(Visit *visit)
    {
        if (visit->close())
            suspended_.push_back(visit);
    }

    std::shared_ptr<Visit> node_;
    std::vector<Visit *> suspended_;
};

} // namespace shim::guard
