/* Listings of the mount:// plugin: a depth-first walk that makes one entry at a time. */
#include "mount.h"

#include <dirent.h>

typedef struct level {
  struct level *parent;
  DIR *directory;
  size_t length; /* Of the directory's path in `walk.path`, with its final slash. */
} level;

typedef struct {
  level *top;
  bool recursive;
  char wanted[PATH_MAX]; /* What every path must start with: the directory, then the prefix. */
  char path[PATH_MAX];   /* Where the walk is. */
  char entry[PATH_MAX];  /* The path lent to the host, until the next call. */
} walk;

/* Take over `fd`, the directory at `state->path`, as the one to read next. */
static bool descend(walk *state, int fd, cistern_status *status) {
  if (!succeeded(fd, status)) return false;
  size_t length = strlen(state->path);
  bool has_slash = length == 0 || state->path[length - 1] == '/';
  level *below = allocate(sizeof *below, status);
  if (below && join(state->path, state->path, has_slash ? "" : "/", status)) {
    *below = (level){state->top, fdopendir(fd), strlen(state->path)};
    if (succeeded(below->directory ? 0 : -1, status)) {
      state->top = below;
      return true;
    }
  }
  free(below);
  close(fd);
  return false;
}

static void ascend(walk *state) {
  level *done = state->top;
  state->top = done->parent;
  closedir(done->directory);
  free(done);
}

static bool starts_with(const char *text, const char *start) {
  return strncmp(text, start, strlen(start)) == 0;
}

static bool walk_next(void *handle, cistern_file_info *info, cistern_status *status) {
  walk *state = handle;
  while (state->top) {
    errno = 0;
    struct dirent *entry = readdir(state->top->directory);
    if (!entry) {
      if (!succeeded(errno ? -1 : 0, status)) return false;
      ascend(state);
      continue;
    }
    const char *name = entry->d_name;
    if (!strcmp(name, ".") || !strcmp(name, "..") || starts_with(name, STAGING_PREFIX)) continue;
    state->path[state->top->length] = '\0';
    if (!join(state->path, state->path, name, status)) return false;
    bool matches = starts_with(state->path, state->wanted);
    if (!matches && !starts_with(state->wanted, state->path)) continue;

    /* A link is listed as a file, with its target's size if that is one. Were a link to a directory
     * followed, the host's delete_recursively would empty that directory too. */
    int parent = dirfd(state->top->directory);
    struct stat found, target;
    int result = fstatat(parent, name, &found, AT_SYMLINK_NOFOLLOW);
    if (result < 0 && errno == ENOENT) continue; /* Deleted just now. */
    if (!succeeded(result, status)) return false;
    if (S_ISLNK(found.st_mode) && !fstatat(parent, name, &target, 0) && S_ISREG(target.st_mode)) {
      found = target;
    }
    size_t length = strlen(state->path);
    if (state->recursive && S_ISDIR(found.st_mode)) {
      int fd = openat(parent, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
      if (!descend(state, fd, status)) return false;
    }
    if (matches) {
      memcpy(state->entry, state->path, length);
      state->entry[length] = '\0';
      info->path = state->entry;
      return examine(0, &found, NULL, info, status);
    }
  }
  return false;
}

static void walk_cleanup(void *handle) {
  walk *state = handle;
  while (state->top) ascend(state);
  free(state);
}

void start_listing(void *fs, const char *path, const cistern_list_options *options,
                   cistern_listing *listing, cistern_status *status) {
  char full[PATH_MAX];
  walk *state = allocate(sizeof *state, status);
  if (!state) return;
  state->recursive = options->recursive;
  if (locate(full, fs, path, status) && join(state->path, path, "", status) &&
      descend(state, open(full, O_RDONLY | O_DIRECTORY | O_CLOEXEC), status) &&
      join(state->wanted, state->path, options->prefix, status)) {
    listing->state = state;
    listing->next = walk_next;
    listing->cleanup = walk_cleanup;
  } else {
    walk_cleanup(state);
  }
}
