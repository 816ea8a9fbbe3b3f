/* Finds the module (the loaded ELF file) that an address belongs to, and looks up its symbols,
 * without the dynamic loader. Modules are cached in the table, whose lock every caller holds.
 *
 * dl_iterate_phdr takes a lock that a forked child can inherit locked, and _dl_find_object needs
 * glibc 2.35. /proc/self/maps needs neither, and is read once for each library. */
#include "tracer.h"

#include <elf.h>
#include <string.h>

enum { FINGERPRINT_BYTES = 1024, MAX_BUILD_ID_BYTES = 32 };

/* One line of /proc/self/maps. */
struct mapping {
    uintptr_t start, end, offset;
    uint64_t inode;
    bool is_readable, is_private;
    const char *path;
};

/* Parse "start-end rwxp offset major:minor inode path". The result's path points into `line`. */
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

/* Asks for the first mapping that ends above `address`. Unless `inode` is 0, the mapping must also
 * be readable and contain that file's byte at `offset`. */
struct mapping_query {
    uintptr_t address, offset;
    uint64_t inode;
};

static bool matches_query(const struct mapping *mapping, struct mapping_query query) {
    bool has_byte = mapping->inode == query.inode && mapping->is_readable &&
                    query.offset - mapping->offset < mapping->end - mapping->start;
    return mapping->end > query.address && (!query.inode || has_byte);
}

/* Set `*found` to the mapping that `query` asks for, and `*file_start` to the last mapping up to it
 * that starts a file. Returns false if there is no match. The path in `*found` lies in the table's
 * scratch buffer, and is valid until that is next used. */
static bool scan_maps(struct mapping_query query, struct mapping *found,
                      struct mapping *file_start) {
    int fd = open_file("/proc/thread-self/maps", O_RDONLY);
    if (fd < 0)
        fd = open_file("/proc/self/maps", O_RDONLY);
    if (fd < 0)
        return false;
    char *buffer = table->state.scratch;
    struct mapping first = {0}, mapping = {0};
    size_t buffered_bytes = 0;
    long got;
    while (!matches_query(&mapping, query) &&
           (got = SYSCALL(read, fd, buffer + buffered_bytes,
                          sizeof table->state.scratch - buffered_bytes)) > 0) {
        char *line = buffer, *end = buffer + buffered_bytes + got, *newline;
        while (!matches_query(&mapping, query) &&
               (newline = memchr(line, '\n', (size_t)(end - line)))) {
            *newline = 0;
            mapping = parse_mapping(line);
            if (mapping.inode && !mapping.offset && mapping.is_readable)
                first = mapping;
            line = newline + 1;
        }
        buffered_bytes = (size_t)(end - line);
        if (!matches_query(&mapping, query))
            memmove(buffer, line, buffered_bytes);
    }
    SYSCALL(close, fd);
    *found = mapping;
    *file_start = first;
    return matches_query(&mapping, query);
}

/* As scan_maps, for the mapping that contains `address`. */
static bool find_mapping(uintptr_t address, struct mapping *found, struct mapping *file_start) {
    return scan_maps((struct mapping_query){.address = address}, found, file_start) &&
           address >= found->start;
}

bool mapping_is_private(uintptr_t address) {
    struct mapping mapping, first;
    return find_mapping(address, &mapping, &first) && mapping.is_private;
}

/* Return the program headers of the file whose ELF header is mapped at `first`, or NULL. patchelf
 * moves them to the file's end, into a segment whose address is not its offset in the file. */
static const Elf64_Phdr *find_program_headers(const struct mapping *first) {
    uintptr_t offset = ((const Elf64_Ehdr *)first->start)->e_phoff;
    struct mapping_query query = {first->start, offset, first->inode};
    struct mapping containing = *first, unused;
    if (!matches_query(&containing, query) && !scan_maps(query, &containing, &unused))
        return NULL;
    return (const Elf64_Phdr *)(containing.start + offset - containing.offset);
}

/* Start `*module` from the mapping that contains `pc`. For an ELF file, also set the module's image
 * and path, and `*headers`. Returns false if no such mapping is found. */
static bool locate_module(uintptr_t pc, struct module *module, const Elf64_Phdr **headers) {
    struct mapping mapping, first;
    if (!find_mapping(pc, &mapping, &first))
        return false;
    *module = (struct module){.start = mapping.start, .end = mapping.end};
    if (mapping.inode && mapping.inode == first.inode && is_readable_address(first.start) &&
        !memcmp((void *)first.start, ELFMAG, SELFMAG)) {
        module->image = first.start;
        module->path = table_intern_string(mapping.path, strlen(mapping.path), 0);
        *headers = find_program_headers(&first);
    }
    return true;
}

/* Store the GNU build id from the ELF notes in [note, end). Returns the string's offset, or 0. */
static uint32_t store_build_id(uintptr_t note, uintptr_t end) {
    while (note + sizeof(Elf64_Nhdr) + MAX_BUILD_ID_BYTES <= end + 16 &&
           is_readable_address(note)) {
        const Elf64_Nhdr *head = (void *)note;
        uintptr_t data = note + sizeof *head + ((head->n_namesz + 3) & ~3U);
        note = data + ((head->n_descsz + 3) & ~3U);
        if (head->n_type == NT_GNU_BUILD_ID && head->n_descsz <= MAX_BUILD_ID_BYTES && note <= end)
            return table_intern_string((void *)data, head->n_descsz, 0);
    }
    return 0;
}

/* Fill in the rest of `module` from its program `headers`, unless they are unreadable. */
static void read_headers(struct module *module, const Elf64_Phdr *headers) {
    const Elf64_Ehdr *elf = (void *)module->image;
    uintptr_t read_only_end = 0;
    if (!is_readable_address((uintptr_t)headers) ||
        !is_readable_address((uintptr_t)(headers + elf->e_phnum) - 1))
        return;
    for (int i = elf->e_phnum - 1; i >= 0; i--)
        if (headers[i].p_type == PT_LOAD && headers[i].p_offset < PAGE_BYTES)
            module->bias = module->image - (headers[i].p_vaddr - headers[i].p_offset);
    for (int i = 0; i < elf->e_phnum; i++) {
        uintptr_t address = module->bias + headers[i].p_vaddr;
        if (headers[i].p_type == PT_GNU_EH_FRAME && is_readable_address(address))
            module->eh_frame_hdr = address;
        else if (headers[i].p_type == PT_DYNAMIC && is_readable_address(address))
            module->dynamic = address;
        else if (headers[i].p_type == PT_NOTE && !module->build_id)
            module->build_id = store_build_id(address, address + headers[i].p_memsz);
        else if (headers[i].p_type == PT_GNU_RELRO)
            read_only_end = address + headers[i].p_memsz;
    }
    /* Find the data that stays writable. Some linkers give RELRO a segment of its own, and others
     * put it at the start of the data segment. */
    for (int i = 0; i < elf->e_phnum && !module->data_end; i++) {
        uintptr_t start = module->bias + headers[i].p_vaddr, end = start + headers[i].p_filesz;
        if (headers[i].p_type == PT_LOAD && headers[i].p_flags & PF_W && end > read_only_end) {
            module->data_start = start > read_only_end ? start : read_only_end;
            module->data_end = end;
        }
    }
}

/* Return a hash of the first bytes at `image`, or 0 if they are unreadable. It changes if the
 * library is unloaded, or another is loaded in its place. */
static uint64_t fingerprint(uintptr_t image) {
    if (!is_readable_address(image))
        return 0;
    uint64_t hash = 0;
    for (size_t i = 0; i < FINGERPRINT_BYTES / 8; i++)
        hash = (hash << 5 | hash >> 59) + ((const uint64_t *)image)[i];
    return hash | 1;
}

const struct module *module_find(uintptr_t pc) {
    uint32_t *count = &table->state.module_count;
    struct module *slot = NULL;
    for (struct module *module = table->modules; module < table->modules + *count; module++) {
        if (pc >= module->start && pc < module->end) {
            if (!module->image || module->fingerprint == fingerprint(module->image))
                return module;
            module->end = 0;
        }
        if (!module->end)
            slot = module;
    }
    struct module found;
    const Elf64_Phdr *headers = NULL;
    if (!locate_module(pc, &found, &headers))
        return NULL;
    if (!slot && table_reserve(MODULES, (*count + 1) * sizeof found))
        slot = &table->modules[(*count)++];
    if (!slot && *count)
        slot = &table->modules[sampler_random() % *count];
    if (!slot)
        return NULL;
    if (found.image) {
        found.fingerprint = fingerprint(found.image);
        read_headers(&found, headers);
        python_inspect_module(&found);
    }
    *slot = found;
    return slot;
}

void modules_note_unload(void) {
    struct tracer_state *state = &table->state;
    bool has_unloaded = false;
    for (struct module *module = table->modules; module < table->modules + state->module_count;
         module++) {
        if (module->end && module->image && module->fingerprint != fingerprint(module->image)) {
            module->end = 0;
            has_unloaded = true;
        }
    }
    if (!has_unloaded)
        return;
    STORE(state->unloads, state->unloads + 1);
    for (size_t i = 0; i < RULE_SLOTS; i++)
        STORE(state->rules[i].check, 0);
}

/* dlsym cannot be used: it may allocate, and cannot see into a library opened with RTLD_LOCAL. */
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
