/* What the files of the mount:// plugin share. mount.c says what the plugin is for. */
#ifndef MOUNT_H
#define MOUNT_H

#define _DEFAULT_SOURCE
#define _DARWIN_C_SOURCE

#include <cistern_plugin.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

/* Files being written have names that start with this, and listings hide them. */
#define STAGING_PREFIX ".mount-staging-"

typedef struct {
  char root[PATH_MAX]; /* Absolute, with a final slash. */
  atomic_ullong requests, bytes_read;
  atomic_uint forks; /* Which process the two totals are of. */
} store;

/* Add to this process's totals. */
void tally(store *fs, uint64_t requests, uint64_t bytes_read);

/* Each of these returns false or NULL after setting `status`. */
void *allocate(size_t size, cistern_status *status);
bool succeeded(int result, cistern_status *status);
bool join(char out[PATH_MAX], const char *first, const char *second, cistern_status *status);
bool locate(char out[PATH_MAX], const store *fs, const char *path, cistern_status *status);
/* Describe what a stat call that returned `result` found, unless `version` is no longer there. */
bool examine(int result, const struct stat *found, const char *version, cistern_file_info *info,
             cistern_status *status);
/* Rename, leaving a target that exists alone unless `overwrite`. */
bool move(const char *source, const char *target, bool overwrite, cistern_status *status);

/* files.c */
extern const cistern_random_access_file_ops reader_ops;
extern const cistern_writable_file_ops writer_ops;
extern const cistern_memory_region_ops region_ops;
void *new_reader(void *fs, const char *path, cistern_status *status);
void *new_writer(void *fs, const char *path, const cistern_write_options *options,
                 cistern_status *status);
void *new_region(void *fs, const char *path, cistern_status *status);

/* listing.c */
void start_listing(void *fs, const char *path, const cistern_list_options *options,
                   cistern_listing *listing, cistern_status *status);

#endif
