#include "progress.h"

#include <ovd.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace shim::progress
{

/* A shorter wait is over before anyone has read of it. */
constexpr double LEAST_WAIT_S = 1;

static std::atomic<bool> is_shown;

/* torchrun's ranks have sessions of their own, for which tcgetpgrp fails. */
static bool is_watched()
{
    const char *kind = std::getenv("TERM");
    pid_t foreground = tcgetpgrp(STDERR_FILENO);

    return isatty(STDERR_FILENO) && !(kind && !std::strcmp(kind, "dumb")) &&
           (foreground < 0 || foreground == getpgrp());
}

/* Each write covers the whole line, so ranks that wait together show as one. */
void show(const char *awaited, double waited_s)
{
    if (waited_s < LEAST_WAIT_S || !is_watched())
        return;
    is_shown = true;
    dprintf(STDERR_FILENO, "\rovd: waiting for the trial of %.36s (%.0f s)\x1b[K", awaited,
            waited_s);
}

void clear()
{
    if (is_shown.load(std::memory_order_relaxed) && is_shown.exchange(false))
        dprintf(STDERR_FILENO, "\r\x1b[K");
}

extern "C" OVD_API void ovd_torch_show_progress(const char *awaited, double waited_s)
{
    show(awaited, waited_s);
}

extern "C" OVD_API void ovd_torch_clear_progress(void)
{
    clear();
}

} // namespace shim::progress
