/* The three file tables of the mount:// plugin. */
#include "mount.h"

#include <sys/mman.h>
#include <time.h>

/* A read looks for a cancellation after each piece of this size. */
#define PIECE_BYTES ((size_t)4 << 20)

/* Open a regular file that has `version`, and describe it. Returns -1 after setting `status`. */
static int open_file(const char *full, const char *version, cistern_file_info *info,
                     cistern_status *status) {
  struct stat found;
  /* Without O_NONBLOCK, opening a pipe would wait for a writer. */
  int fd = open(full, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (examine(fd < 0 ? -1 : fstat(fd, &found), &found, version, info, status)) {
    if (S_ISREG(found.st_mode)) return fd;
    if (info->is_directory) cistern_fail_errno(status, EISDIR);
    else cistern_fail(status, CISTERN_FAILED_PRECONDITION, "not a regular file");
  }
  if (fd >= 0) close(fd);
  return -1;
}

/* ---- Reading. An unpinned read opens the file anew, which is when NFS asks what changed. ---- */

typedef struct {
  store *fs;
  atomic_bool cancelled;
  atomic_int fd; /* -1, or the first one opened, which pinned reads use. Set only once. */
  char full[PATH_MAX];
} reader;

void *new_reader(void *fs, const char *path, cistern_status *status) {
  reader *file = allocate(sizeof *file, status);
  if (file && !locate(file->full, fs, path, status)) {
    free(file);
    return NULL;
  }
  if (file) {
    file->fs = fs;
    file->fd = -1;
  }
  return file;
}

static void reader_cleanup(void *handle) {
  reader *file = handle;
  if (file->fd >= 0) close(file->fd);
  free(file);
}

static uint64_t read_range(reader *file, int fd, uint64_t offset, char *out, size_t size,
                           cistern_status *status) {
  size_t done = 0;
  while (done < size && !file->cancelled) {
    size_t piece = size - done < PIECE_BYTES ? size - done : PIECE_BYTES;
    ssize_t count = pread(fd, out + done, piece, (off_t)(offset + done));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) cistern_fail_errno(status, errno);
    if (count <= 0) break;
    done += (size_t)count;
  }
  return done;
}

/* Fill the ranges, then require the file still to have `version`: else they may be a mixture. */
static uint64_t read_version(reader *file, int fd, size_t count, const uint64_t *offsets,
                             void *const *outs, const size_t *sizes, const char *version,
                             cistern_file_info *info, cistern_status *status) {
  uint64_t total = 0;
  for (size_t i = 0; i < count && status->code == CISTERN_OK; i++) {
    total += read_range(file, fd, offsets[i], outs[i], sizes[i], status);
  }
  tally(file->fs, 0, total);
  if (file->cancelled) cistern_fail_errno(status, ECANCELED);
  struct stat found;
  if (status->code == CISTERN_OK) examine(fstat(fd, &found), &found, version, info, status);
  return total;
}

static uint64_t reader_read_ranges(void *handle, size_t count, const uint64_t *offsets,
                                   void *const *outs, const size_t *sizes, const char *version,
                                   cistern_file_info *info, cistern_status *status) {
  reader *file = handle;
  tally(file->fs, 1, 0);
  int kept = file->fd;
  if (version && kept >= 0) {
    uint64_t total = read_version(file, kept, count, offsets, outs, sizes, version, info, status);
    if (status->code != CISTERN_VERSION_CHANGED) return total;
    status->code = CISTERN_OK; /* The version may be that of a file which has replaced this one. */
  }
  cistern_file_info opened = {.struct_size = sizeof opened};
  int fd = open_file(file->full, version, &opened, status);
  if (fd < 0) return 0;
  uint64_t total =
      read_version(file, fd, count, offsets, outs, sizes, opened.version, info, status);
  int none = -1;
  if (!atomic_compare_exchange_strong(&file->fd, &none, fd)) close(fd);
  return total;
}

static uint64_t reader_read(void *file, uint64_t offset, void *out, size_t size,
                            const char *version, cistern_file_info *info, cistern_status *status) {
  return reader_read_ranges(file, 1, &offset, &out, &size, version, info, status);
}

static void reader_cancel(void *file) { ((reader *)file)->cancelled = true; }

const cistern_random_access_file_ops reader_ops = {
    .struct_size = sizeof reader_ops,
    .cleanup = reader_cleanup,
    .read = reader_read,
    .read_ranges = reader_read_ranges,
    .cancel = reader_cancel,
};

/* ---- Writing: to a staging file beside the target, which takes its place on close. ---- */

typedef struct {
  int fd;
  bool exclusive;
  char target[PATH_MAX], staging[PATH_MAX];
} writer;

static bool start_writing(writer *file, void *fs, const char *path, cistern_status *status) {
  if (!locate(file->target, fs, path, status)) return false;
  struct stat found;
  if (stat(file->target, &found) == 0 && !S_ISREG(found.st_mode)) {
    cistern_fail_errno(status, S_ISDIR(found.st_mode) ? EISDIR : EINVAL);
    return false;
  }
  /* Other machines write here too, so a name is only ours once O_EXCL has said so. */
  static atomic_uint serial;
  do {
    char name[64];
    snprintf(name, sizeof name, STAGING_PREFIX "%ld-%u", (long)getpid(), serial++);
    strcpy(file->staging, file->target);
    strrchr(file->staging, '/')[1] = '\0';
    if (!join(file->staging, file->staging, name, status)) return false;
    file->fd = open(file->staging, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  } while (file->fd < 0 && errno == EEXIST);
  return succeeded(file->fd, status);
}

void *new_writer(void *fs, const char *path, const cistern_write_options *options,
                 cistern_status *status) {
  writer *file = allocate(sizeof *file, status);
  if (file && !start_writing(file, fs, path, status)) {
    free(file);
    return NULL;
  }
  if (file) file->exclusive = options->exclusive;
  return file;
}

static void writer_append(void *handle, const void *data, size_t size, cistern_status *status) {
  writer *file = handle;
  for (size_t done = 0; done < size;) {
    size_t piece = size - done < PIECE_BYTES ? size - done : PIECE_BYTES;
    ssize_t count = write(file->fd, (const char *)data + done, piece);
    if (count < 0 && errno == EINTR) continue;
    if (!succeeded((int)count, status)) return;
    done += (size_t)count;
  }
}

static void writer_close(void *handle, cistern_status *status) {
  writer *file = handle;
  /* The kernel's own clock is so coarse that two quick writes could share a version. */
  struct timespec times[2];
  clock_gettime(CLOCK_REALTIME, &times[0]);
  times[1] = times[0];
  futimens(file->fd, times);
  int fd = file->fd;
  file->fd = -1;
  /* NFS may report a failed write only now. */
  if (succeeded(close(fd), status)) move(file->staging, file->target, !file->exclusive, status);
}

static void writer_abort(void *handle, cistern_status *status) {
  writer *file = handle;
  if (file->fd >= 0) close(file->fd);
  succeeded(unlink(file->staging), status);
}

const cistern_writable_file_ops writer_ops = {
    .struct_size = sizeof writer_ops,
    .cleanup = free,
    .append = writer_append,
    .close = writer_close,
    .abort = writer_abort,
};

/* ---- Memory regions ---- */

typedef struct {
  void *data;
  size_t size;
} region;

void *new_region(void *fs, const char *path, cistern_status *status) {
  char full[PATH_MAX];
  cistern_file_info info = {.struct_size = sizeof info};
  int fd = locate(full, fs, path, status) ? open_file(full, NULL, &info, status) : -1;
  if (fd < 0) return NULL;
  region *mapped = allocate(sizeof *mapped, status);
  if (mapped && info.size > 0) {
    mapped->size = info.size;
    mapped->data = mmap(NULL, mapped->size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (!succeeded(mapped->data == MAP_FAILED ? -1 : 0, status)) {
      free(mapped);
      mapped = NULL;
    }
  }
  close(fd);
  return mapped;
}

static const void *region_data(void *handle, size_t *size) {
  region *mapped = handle;
  *size = mapped->size;
  return mapped->data;
}

static void region_cleanup(void *handle) {
  region *mapped = handle;
  if (mapped->size > 0) munmap(mapped->data, mapped->size);
  free(mapped);
}

const cistern_memory_region_ops region_ops = {
    .struct_size = sizeof region_ops,
    .cleanup = region_cleanup,
    .data = region_data,
};
