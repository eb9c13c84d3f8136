#pragma once

#define ARRAY_COUNT(array) (sizeof(array) / sizeof *(array))
