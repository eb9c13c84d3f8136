/* Removes one key and its value from the text of a YAML file, and keeps every other byte. */
#pragma once

#include <stddef.h>
#include <yaml.h>

/*
 * `key` is a node of the document that was parsed from `text`. Returns the new text, with a NUL
 * after it, for the caller to free. An entry that has its lines to itself takes them with it.
 * Anchors and merge keys can make the result mean something else, so parse it again to be sure.
 */
char *strip_key(const char *text, size_t size, const yaml_node_t *key, size_t *new_size);
