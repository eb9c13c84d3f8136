/* The counts of calls behind ovd.torch.stats(). session.h declares Tally. */
#include <algorithm>
#include <cstdio>
#include <cstring>

#include "session.h"

namespace shim
{

Tally::Tally(const char *name) noexcept : op(name), next_(first_)
{
    first_ = this;
}

void Tally::Outcome::set_detail(const char *text)
{
    if (!*text || is_detail_in_use.test_and_set(std::memory_order_acquire))
        return;
    if (std::strcmp(detail, text) != 0)
        std::snprintf(detail, sizeof detail, "%s", text);
    is_detail_in_use.clear(std::memory_order_release);
}

std::string Tally::Outcome::copy_detail()
{
    if (is_detail_in_use.test_and_set(std::memory_order_acquire))
        return "";

    std::string text = detail;
    is_detail_in_use.clear(std::memory_order_release);
    std::replace_if(
        text.begin(), text.end(), [](char each) { return each == '\n' || each == '\r'; }, ' ');
    return text;
}

/* Two threads may each add the same outcome. Whoever reads the lines sums them. */
void Tally::count(int64_t route, const char *served_by, const char *reason, const char *detail)
{
    for (size_t i = 0, used = std::min(used_.load(), MAX_OUTCOMES); i < used; i++) {
        Outcome &outcome = outcomes_[i];

        if (outcome.ready && outcome.route == route && !std::strcmp(outcome.reason, reason) &&
            !std::strcmp(outcome.served_by, served_by)) {
            outcome.calls.fetch_add(1, std::memory_order_relaxed);
            outcome.set_detail(detail);
            return;
        }
    }

    size_t at = used_++;
    if (at >= MAX_OUTCOMES)
        return;

    Outcome &outcome = outcomes_[at];
    outcome.route = route;
    std::snprintf(outcome.served_by, sizeof outcome.served_by, "%s", served_by);
    std::snprintf(outcome.reason, sizeof outcome.reason, "%s", reason);
    outcome.set_detail(detail);
    outcome.calls = 1;
    outcome.ready = true;
}

std::string Tally::describe_all()
{
    std::string text;

    for (Tally *tally = first_; tally; tally = tally->next_) {
        for (Outcome &outcome : tally->outcomes_) {
            if (outcome.ready && outcome.calls)
                text += c10::str(tally->op, '\t', outcome.route, '\t', &outcome.served_by[0], '\t',
                                 &outcome.reason[0], '\t', outcome.calls.load(), '\t',
                                 outcome.copy_detail(), '\n');
        }
    }
    return text;
}

void Tally::reset_all()
{
    for (Tally *tally = first_; tally; tally = tally->next_) {
        for (Outcome &outcome : tally->outcomes_)
            outcome.calls = 0;
    }
}

} // namespace shim
