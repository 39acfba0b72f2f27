/* mount://, a cisternfs plugin for a slow mounted filesystem such as NFS, Lustre or a FUSE mount.
 *
 * cisternfs reads a plain local path directly. This plugin does not declare CISTERN_LOCAL, so the
 * same file as mount://mnt/nfs/model.safetensors gets parallel reads, read-ahead, the RAM cache and
 * the disk tier. Its one option, `root`, is the directory that paths start from: by default "/".
 *
 *   cc -O2 -shared -fPIC -fvisibility=hidden -o libmount_plugin.so mount.c files.c listing.c \
 *      -I"$(python -c 'import filesystem_api; print(filesystem_api.get_include())')"
 *   CISTERNFS_PLUGINS=$PWD/libmount_plugin.so cisternfs plugins check mount://tmp
 *
 * It has no locks or threads and reads with pread, so a fork need only restart its counters.
 * Copying, and making or deleting a tree, are left to the host's defaults. There is no appending,
 * which NFS cannot do without risking another writer's bytes.
 */
#include "mount.h"

#include <pthread.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

static unsigned forks; /* Changed only in a new child, which has one thread. */

static void after_fork(void) { forks++; }

void tally(store *fs, uint64_t requests, uint64_t bytes_read) {
  if (fs->forks != forks && atomic_exchange(&fs->forks, forks) != forks) {
    fs->requests = 0;
    fs->bytes_read = 0;
  }
  fs->requests += requests;
  fs->bytes_read += bytes_read;
}

void *allocate(size_t size, cistern_status *status) {
  void *memory = calloc(1, size);
  if (!memory) cistern_fail_errno(status, ENOMEM);
  return memory;
}

bool succeeded(int result, cistern_status *status) {
  if (result < 0) cistern_fail_errno(status, errno);
  return result >= 0;
}

bool join(char out[PATH_MAX], const char *first, const char *second, cistern_status *status) {
  size_t first_size = strlen(first), second_size = strlen(second);
  if (first_size + second_size >= PATH_MAX) {
    cistern_fail_errno(status, ENAMETOOLONG);
    return false;
  }
  memmove(out, first, first_size);
  memcpy(out + first_size, second, second_size + 1);
  return true;
}

bool locate(char out[PATH_MAX], const store *fs, const char *path, cistern_status *status) {
  for (const char *dots = path; (dots = strstr(dots, "..")); dots++) {
    if ((dots == path || dots[-1] == '/') && (dots[2] == '/' || dots[2] == '\0')) {
      cistern_fail(status, CISTERN_INVALID_ARGUMENT, "a path cannot go up with \"..\"");
      return false;
    }
  }
  return join(out, fs->root, path, status);
}

/* Write `number` as 16 hex digits. Every read makes a version, and snprintf is far slower. */
static char *put_hex(char *out, uint64_t number) {
  for (int shift = 60; shift >= 0; shift -= 4) *out++ = "0123456789abcdef"[number >> shift & 15];
  return out;
}

bool examine(int result, const struct stat *found, const char *version, cistern_file_info *info,
             cistern_status *status) {
  if (result < 0) {
    bool missing = errno == ENOENT || errno == ENOTDIR;
    if (missing && version) cistern_fail(status, CISTERN_VERSION_CHANGED, "the file was deleted");
    else cistern_fail_errno(status, missing ? ENOENT : errno);
    return false;
  }
  info->is_directory = S_ISDIR(found->st_mode);
  info->mtime_ns = (int64_t)found->st_mtim.tv_sec * 1000000000 + found->st_mtim.tv_nsec;
  if (!info->is_directory) {
    info->size = (uint64_t)found->st_size;
    char *end = put_hex(put_hex(info->version, found->st_ino), info->size);
    *put_hex(end, (uint64_t)info->mtime_ns) = '\0';
  }
  if (version && strcmp(version, info->version) != 0) {
    cistern_fail(status, CISTERN_VERSION_CHANGED, "the file has changed");
    return false;
  }
  return true;
}

bool move(const char *source, const char *target, bool overwrite, cistern_status *status) {
  if (!overwrite) {
    /* link refuses a taken name atomically, but not for directories nor on every filesystem. */
    if (linkat(AT_FDCWD, source, AT_FDCWD, target, 0) == 0) {
      return succeeded(unlink(source), status);
    }
    struct stat found;
    if (errno != ENOENT && lstat(target, &found) == 0) {
      cistern_fail_errno(status, EEXIST);
      return false;
    }
  }
  return succeeded(rename(source, target), status);
}

static void *store_init(const char *const *options, cistern_status *status) {
  const char *root = "/";
  for (; *options; options += 2) {
    if (strcmp(options[0], "root") != 0 || options[1][0] != '/') {
      cistern_fail(status, CISTERN_INVALID_ARGUMENT, "the only option is root, an absolute path");
      return NULL;
    }
    root = options[1];
  }
  store *fs = allocate(sizeof *fs, status);
  if (fs && !join(fs->root, root, root[strlen(root) - 1] == '/' ? "" : "/", status)) {
    free(fs);
    return NULL;
  }
  return fs;
}

static void store_stat(void *fs, const char *path, const char *version, cistern_file_info *info,
                       cistern_status *status) {
  char full[PATH_MAX];
  struct stat found;
  if (locate(full, fs, path, status)) examine(stat(full, &found), &found, version, info, status);
}

static void store_create_dir(void *fs, const char *path, cistern_status *status) {
  char full[PATH_MAX];
  if (locate(full, fs, path, status)) succeeded(mkdir(full, 0777), status);
}

static void store_delete_file(void *fs, const char *path, const char *version,
                              cistern_status *status) {
  char full[PATH_MAX];
  struct stat found;
  cistern_file_info info = {.struct_size = sizeof info};
  if (!locate(full, fs, path, status)) return;
  if (!examine((version ? stat : lstat)(full, &found), &found, version, &info, status)) return;
  if (info.is_directory) cistern_fail_errno(status, EISDIR);
  else succeeded(unlink(full), status);
}

static void store_delete_dir(void *fs, const char *path, cistern_status *status) {
  char full[PATH_MAX];
  if (locate(full, fs, path, status)) succeeded(rmdir(full), status);
}

static void store_rename(void *fs, const char *source, const char *target, bool overwrite,
                         cistern_status *status) {
  char from[PATH_MAX], to[PATH_MAX];
  if (locate(from, fs, source, status) && locate(to, fs, target, status)) {
    move(from, to, overwrite, status);
  }
}

static void store_counters(void *handle, cistern_counter_sink sink) {
  store *fs = handle;
  tally(fs, 0, 0);
  sink("requests", (double)fs->requests);
  sink("bytes_read", (double)fs->bytes_read);
}

static const cistern_filesystem_ops store_ops = {
    .struct_size = sizeof store_ops,
    .init = store_init,
    .cleanup = free,
    .new_random_access_file = new_reader,
    .stat = store_stat,
    .list = start_listing,
    .new_writable_file = new_writer,
    .new_memory_region = new_region,
    .create_dir = store_create_dir,
    .delete_file = store_delete_file,
    .delete_dir = store_delete_dir,
    .rename = store_rename,
    .counters = store_counters,
};

const cistern_plugin *cistern_plugin_init(uint32_t host_api_version, cistern_status *status) {
  static const char *const schemes[] = {"mount", NULL};
  static const cistern_plugin plugin = {
      .struct_size = sizeof plugin,
      .abi_version = CISTERN_ABI_VERSION,
      .api_version = CISTERN_API_VERSION,
      .name = "mount",
      .schemes = schemes,
      .filesystem = &store_ops,
      .random_access_file = &reader_ops,
      .writable_file = &writer_ops,
      .memory_region = &region_ops,
      .capabilities = CISTERN_VERSIONS | CISTERN_REAL_DIRECTORIES | CISTERN_ATOMIC_RENAME,
      .version = "1.0",
  };
  (void)host_api_version; /* Nothing here is newer than the first API. */
  int error = pthread_atfork(NULL, NULL, after_fork);
  if (error) cistern_fail_errno(status, error);
  return error ? NULL : &plugin;
}
