/* Finds the ELF file that an address belongs to.
 *
 * dl_iterate_phdr takes a lock that a forked child can inherit locked, and _dl_find_object
 * needs glibc 2.35. /proc/self/maps needs neither, and is read once for each library. */
#include "tracer.h"

#include <elf.h>
#include <string.h>

enum { FINGERPRINT_BYTES = 1024, MAX_BUILD_ID_BYTES = 32 };

struct mapping {
    uintptr_t start, end, offset;
    uint64_t inode;
    bool is_readable, is_private;
    const char *path;
};

/* start-end rwxp offset major:minor inode path */
static struct mapping parse_mapping(char *line) {
    struct mapping mapping;
    mapping.start = parse_number(&line, 16);
    mapping.end = parse_number(&line, 16);
    mapping.is_readable = *line == 'r';
    mapping.is_private = strnlen(line, 5) == 5 && line[3] == 'p';
    line += strnlen(line, 5);
    mapping.offset = parse_number(&line, 16);
    parse_number(&line, 16);
    parse_number(&line, 16);
    mapping.inode = parse_number(&line, 10);
    while (*line == ' ')
        line++;
    mapping.path = line;
    return mapping;
}

/* The first mapping that ends above `address`. With an inode, it must also show that file's byte at
 * `offset`. */
struct goal {
    uintptr_t address, offset;
    uint64_t inode;
};

static bool is_goal(const struct mapping *mapping, struct goal goal) {
    bool has_byte = mapping->inode == goal.inode && mapping->is_readable &&
                    goal.offset - mapping->offset < mapping->end - mapping->start;
    return mapping->end > goal.address && (!goal.inode || has_byte);
}

/* Finds that mapping, and the last one before it that starts a file. */
static bool scan_maps(struct goal goal, struct mapping *found, struct mapping *file_start) {
    int fd = open_file("/proc/thread-self/maps", O_RDONLY);
    if (fd < 0)
        fd = open_file("/proc/self/maps", O_RDONLY);
    if (fd < 0)
        return false;
    char *buffer = table->state.scratch;
    struct mapping first = {0}, mapping = {0};
    size_t held = 0;
    long got;
    while (!is_goal(&mapping, goal) &&
           (got = CALL(read, fd, buffer + held, sizeof table->state.scratch - held)) > 0) {
        char *line = buffer, *end = buffer + held + got, *newline;
        while (!is_goal(&mapping, goal) && (newline = memchr(line, '\n', (size_t)(end - line)))) {
            *newline = 0;
            mapping = parse_mapping(line);
            if (mapping.inode && !mapping.offset && mapping.is_readable)
                first = mapping;
            line = newline + 1;
        }
        held = (size_t)(end - line);
        if (!is_goal(&mapping, goal))
            memmove(buffer, line, held);
    }
    CALL(close, fd);
    *found = mapping;
    *file_start = first;
    return is_goal(&mapping, goal);
}

static bool find_mapping(uintptr_t address, struct mapping *found, struct mapping *file_start) {
    return scan_maps((struct goal){.address = address}, found, file_start) &&
           address >= found->start;
}

bool mapping_is_private(uintptr_t address) {
    struct mapping mapping, first;
    return find_mapping(address, &mapping, &first) && mapping.is_private;
}

/* patchelf moves the program headers to the file's end, into a segment whose address is not its
 * offset in the file. `first` is the mapping of the ELF header. */
static const Elf64_Phdr *find_program_headers(const struct mapping *first) {
    uintptr_t offset = ((const Elf64_Ehdr *)first->start)->e_phoff;
    struct goal goal = {first->start, offset, first->inode};
    struct mapping holder = *first, unused;
    if (!is_goal(&holder, goal) && !scan_maps(goal, &holder, &unused))
        return NULL;
    return (const Elf64_Phdr *)(holder.start + offset - holder.offset);
}

static bool locate(uintptr_t pc, struct module *module, const Elf64_Phdr **headers) {
    struct mapping mapping, first;
    if (!find_mapping(pc, &mapping, &first))
        return false;
    *module = (struct module){.start = mapping.start, .end = mapping.end};
    if (mapping.inode && mapping.inode == first.inode && readable(first.start) &&
        !memcmp((void *)first.start, ELFMAG, SELFMAG)) {
        module->image = first.start;
        module->path = table_string(mapping.path, strlen(mapping.path), 0);
        *headers = find_program_headers(&first);
    }
    return true;
}

static uint32_t store_build_id(uintptr_t note, uintptr_t end) {
    while (note + sizeof(Elf64_Nhdr) + MAX_BUILD_ID_BYTES <= end + 16 && readable(note)) {
        const Elf64_Nhdr *head = (void *)note;
        uintptr_t data = note + sizeof *head + ((head->n_namesz + 3) & ~3U);
        note = data + ((head->n_descsz + 3) & ~3U);
        if (head->n_type == NT_GNU_BUILD_ID && head->n_descsz <= MAX_BUILD_ID_BYTES && note <= end)
            return table_string((void *)data, head->n_descsz, 0);
    }
    return 0;
}

static void read_headers(struct module *module, const Elf64_Phdr *headers) {
    const Elf64_Ehdr *elf = (void *)module->image;
    uintptr_t read_only_end = 0;
    if (!readable((uintptr_t)headers) || !readable((uintptr_t)(headers + elf->e_phnum) - 1))
        return;
    for (int i = elf->e_phnum - 1; i >= 0; i--)
        if (headers[i].p_type == PT_LOAD && headers[i].p_offset < PAGE_BYTES)
            module->bias = module->image - (headers[i].p_vaddr - headers[i].p_offset);
    for (int i = 0; i < elf->e_phnum; i++) {
        uintptr_t address = module->bias + headers[i].p_vaddr;
        if (headers[i].p_type == PT_GNU_EH_FRAME && readable(address))
            module->eh_frame_hdr = address;
        else if (headers[i].p_type == PT_DYNAMIC && readable(address))
            module->dynamic = address;
        else if (headers[i].p_type == PT_NOTE && !module->build_id)
            module->build_id = store_build_id(address, address + headers[i].p_memsz);
        else if (headers[i].p_type == PT_GNU_RELRO)
            read_only_end = address + headers[i].p_memsz;
    }
    /* Some linkers give what becomes read-only a segment of its own, and others only its start. */
    for (int i = 0; i < elf->e_phnum && !module->data_end; i++) {
        uintptr_t start = module->bias + headers[i].p_vaddr, end = start + headers[i].p_filesz;
        if (headers[i].p_type == PT_LOAD && headers[i].p_flags & PF_W && end > read_only_end) {
            module->data_start = start > read_only_end ? start : read_only_end;
            module->data_end = end;
        }
    }
}

/* Another library may have been loaded where this one was. Their first bytes would differ. */
static uint64_t fingerprint(uintptr_t image) {
    if (!readable(image))
        return 0;
    uint64_t hash = 0;
    for (size_t i = 0; i < FINGERPRINT_BYTES / 8; i++)
        hash = (hash << 5 | hash >> 59) + ((const uint64_t *)image)[i];
    return hash | 1;
}

/* The caller has `pc` on its own stack, so the module cannot be unloaded while it is used. */
const struct module *module_find(uintptr_t pc) {
    uint32_t *count = &table->state.module_count;
    struct module *spare = NULL;
    for (struct module *module = table->modules; module < table->modules + *count; module++) {
        if (pc >= module->start && pc < module->end) {
            if (!module->image || module->fingerprint == fingerprint(module->image))
                return module;
            module->end = 0;
        }
        if (!module->end)
            spare = module;
    }
    struct module found;
    const Elf64_Phdr *headers = NULL;
    if (!locate(pc, &found, &headers))
        return NULL;
    if (!spare && table_reserve(MODULES, (*count + 1) * sizeof found))
        spare = &table->modules[(*count)++];
    if (!spare && *count)
        spare = &table->modules[sampler_random() % *count];
    if (!spare)
        return NULL;
    if (found.image) {
        found.fingerprint = fingerprint(found.image);
        read_headers(&found, headers);
        python_consider(&found);
    }
    *spare = found;
    return spare;
}

void modules_note_unload(void) {
    struct state *state = &table->state;
    bool gone = false;
    for (struct module *module = table->modules; module < table->modules + state->module_count;
         module++) {
        if (module->end && module->image && module->fingerprint != fingerprint(module->image)) {
            module->end = 0;
            gone = true;
        }
    }
    if (!gone)
        return;
    STORE(state->unloads, state->unloads + 1);
    for (size_t i = 0; i < RULE_SLOTS; i++)
        STORE(state->rules[i].check, 0);
}

/* dlsym may allocate, and cannot see into a library that was opened with RTLD_LOCAL. */
void *module_symbol_entry(const struct module *module, const char *name) {
    const uint32_t *gnu_hash = NULL;
    const Elf64_Sym *symbols = NULL;
    const char *names = NULL;
    for (const Elf64_Dyn *entry = (void *)module->dynamic; entry && entry->d_tag; entry++) {
        uintptr_t address = entry->d_un.d_ptr; /* glibc relocates these in place, if it can */
        if (address < module->bias)
            address += module->bias;
        if (entry->d_tag == DT_GNU_HASH)
            gnu_hash = (void *)address;
        else if (entry->d_tag == DT_SYMTAB)
            symbols = (void *)address;
        else if (entry->d_tag == DT_STRTAB)
            names = (void *)address;
    }
    if (!gnu_hash || !symbols || !names || !gnu_hash[0])
        return NULL;
    uint32_t hash = 5381, bucket_count = gnu_hash[0], first_symbol = gnu_hash[1];
    for (const char *c = name; *c; c++)
        hash = hash * 33 + (unsigned char)*c;
    const uint32_t *buckets = gnu_hash + 4 + 2 * gnu_hash[2], *chains = buckets + bucket_count;
    for (uint32_t i = buckets[hash % bucket_count]; i && i >= first_symbol; i++) {
        if (symbols[i].st_shndx != SHN_UNDEF && !strcmp(names + symbols[i].st_name, name))
            return (void *)&symbols[i];
        if (chains[i - first_symbol] & 1)
            break;
    }
    return NULL;
}

void *module_symbol(const struct module *module, const char *name) {
    const Elf64_Sym *symbol = module_symbol_entry(module, name);
    return symbol ? (void *)(module->bias + symbol->st_value) : NULL;
}
