#include "daemon/store/activity.h"
