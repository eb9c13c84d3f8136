/*
 * Every call has the same chance of an audit, set so that audits take SAMPLE_SHARE of the time. The
 * gaps are random, so no pattern in the job's calls escapes them. A class's early calls have a
 * greater chance, and are paid for from an allowance of their own.
 */
#include "audit_schedule.h"

#include <ovd.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <mutex>
#include <random>
#include <string>
#include <unordered_map>
#include <utility>

namespace shim::audit_schedule
{

using Clock = std::chrono::steady_clock;

/* Shares of the time. What is unspent is kept only for SAVING_S, or a pause would cost later. */
constexpr double SAMPLE_SHARE = 0.002, EARLY_SHARE = 0.0005, SAVING_S = 1;
constexpr double EARLY_ALLOWANCE_S = 0.5;

/*
 * A class's first FIRST_AUDITS are always due. Then, of its first EARLY_CALLS, call n has the
 * chance DENSE_CALLS / n, until those audits have taken EARLY_CLASS_S.
 */
constexpr uint64_t FIRST_AUDITS = 2, DENSE_CALLS = 8, EARLY_CALLS = 256;
constexpr double EARLY_CLASS_S = 0.01;

/*
 * A class is also due once its calls have grown by this factor since its last audit. So a fast
 * loop, which gives the share of time little to spend, is still audited in each of its phases.
 */
constexpr uint64_t OVERDUE_FACTOR = 3;

/*
 * An audit that loads code or is preempted takes far longer than the next will. So the estimate of
 * a class's cost, which starts at FIRST_COST_S, grows by at most MAX_GROWTH at a time.
 */
constexpr double FIRST_COST_S = 0.001, MAX_GROWTH = 4;

constexpr double MAX_SKIP = 2048, MEMORY_S = 30;
constexpr size_t MAX_CLASSES = 16384;

struct Class {
    uint64_t calls = 0, audits = 0;
    uint64_t overdue_at = OVERDUE_FACTOR * DENSE_CALLS; /* a number of calls */
    double cost_s = FIRST_COST_S, early_spent_s = 0;
    bool was_early = false; /* which allowance paid for the last audit */
};

struct Schedule {
    std::mutex lock;
    std::unordered_map<std::string, Class> classes;
    std::mt19937_64 random{
        static_cast<uint64_t>(Clock::now().time_since_epoch().count() ^ getpid())};
    Clock::time_point last = Clock::now();
    double sample_credit_s = 0, early_credit_s = EARLY_ALLOWANCE_S;
    /* The recent time, and what auditing all its calls would cost. Both fade in MEMORY_S. */
    double elapsed_s = 0, demand_s = 0;
    uint64_t total_audits = 0;
    double total_s = 0;

    void advance()
    {
        Clock::time_point now = Clock::now();
        double passed_s = std::chrono::duration<double>(now - std::exchange(last, now)).count();
        double kept = std::exp(-passed_s / MEMORY_S);

        elapsed_s = elapsed_s * kept + MEMORY_S * (1 - kept);
        demand_s *= kept;
        sample_credit_s =
            std::min(sample_credit_s + passed_s * SAMPLE_SHARE, SAVING_S * SAMPLE_SHARE);
        early_credit_s = std::min(early_credit_s + passed_s * EARLY_SHARE, EARLY_ALLOWANCE_S);
    }

    double uniform()
    {
        return std::uniform_real_distribution<>()(random);
    }

    /* The chance that the class's next call is audited as an early one. */
    double early_chance(const Class &each) const
    {
        if (early_credit_s <= 0)
            return 0;
        if (each.calls >= each.overdue_at ||
            (each.calls <= EARLY_CALLS && each.audits < FIRST_AUDITS))
            return 1;
        if (each.calls > EARLY_CALLS || each.early_spent_s >= EARLY_CLASS_S)
            return 0;
        return static_cast<double>(DENSE_CALLS) / static_cast<double>(each.calls);
    }

    void charge(Class &each, double seconds)
    {
        (each.was_early ? early_credit_s : sample_credit_s) -= seconds;
        if (each.was_early)
            each.early_spent_s += seconds;
    }

    /* `audits` is 1, or -1 to take one back. */
    void spend(Class &each, int audits)
    {
        each.audits += static_cast<uint64_t>(audits);
        charge(each, audits * each.cost_s);
    }
};

/* It is never destroyed. A forked child makes another, since the lock may have been held. */
static Schedule *schedule = [] {
    pthread_atfork(nullptr, nullptr, [] { schedule = new Schedule; });
    return new Schedule;
}();

Pick offer(const char *class_name, uint32_t calls)
{
    std::lock_guard guard(schedule->lock);

    if (schedule->classes.size() >= MAX_CLASSES)
        schedule->classes.clear();

    Class &each = schedule->classes[class_name];
    schedule->advance();
    each.calls += calls;
    schedule->demand_s += calls * each.cost_s;

    /* This call stands for those that were skipped, so it has their chances too. */
    double chance = SAMPLE_SHARE * schedule->elapsed_s / schedule->demand_s;
    double draw = schedule->uniform() / calls;
    bool is_early = draw < schedule->early_chance(each);
    bool is_due = is_early || (draw < chance && schedule->sample_credit_s > 0);

    if (is_due) {
        each.was_early = is_early;
        each.overdue_at = OVERDUE_FACTOR * std::max(each.calls, DENSE_CALLS);
        schedule->spend(each, 1);
    }

    double range = std::min(1 / std::max(chance, schedule->early_chance(each)), MAX_SKIP);
    if (each.calls < each.overdue_at)
        range = std::min(range, static_cast<double>(each.overdue_at - each.calls));
    return {is_due, static_cast<uint32_t>(schedule->uniform() * range)};
}

void record(const char *class_name, double seconds)
{
    std::lock_guard guard(schedule->lock);
    Class &each = schedule->classes[class_name];
    double charged_s = each.cost_s;

    each.cost_s = std::min(seconds, MAX_GROWTH * charged_s);
    schedule->charge(each, each.cost_s - charged_s);
    schedule->total_audits++;
    schedule->total_s += seconds;
}

void cancel(const char *class_name)
{
    std::lock_guard guard(schedule->lock);
    Class &each = schedule->classes[class_name];

    if (each.audits)
        schedule->spend(each, -1);
}

void reset()
{
    std::lock_guard guard(schedule->lock);

    schedule->classes.clear();
    schedule->last = Clock::now();
    schedule->sample_credit_s = schedule->elapsed_s = schedule->demand_s = 0;
    schedule->early_credit_s = EARLY_ALLOWANCE_S;
}

} // namespace shim::audit_schedule

/* For the audits of guards, in _guard/audits/audit_schedule.py. */
extern "C" {

OVD_API bool ovd_torch_offer_audit(const char *class_name, uint32_t calls, uint32_t *skip)
{
    shim::audit_schedule::Pick pick = shim::audit_schedule::offer(class_name, calls);

    *skip = pick.skip;
    return pick.is_due;
}

OVD_API void ovd_torch_record_audit(const char *class_name, double seconds)
{
    shim::audit_schedule::record(class_name, seconds);
}

OVD_API uint64_t ovd_torch_audit_totals(double *seconds)
{
    using shim::audit_schedule::schedule;
    std::lock_guard guard(schedule->lock);

    *seconds = schedule->total_s;
    return schedule->total_audits;
}

OVD_API void ovd_torch_cancel_audit(const char *class_name)
{
    shim::audit_schedule::cancel(class_name);
}
}
