/* Struct offsets in each CPython version. Made by generate_layouts.py. */
struct python_layout {
    char version[8];
    int thread_frame, cframe_frame, frame_back, frame_code, frame_instruction, frame_owner;
    int frame_is_entry, instruction_bytes, code_file, code_name, code_first_line, code_bytecode;
    int ascii_data, compact_data;
};

static const struct python_layout PYTHON_LAYOUTS[] = {
    {"3.7.", 24, -1, 24, 32, 104, -1, -1, 1, 96, 104, 36, -1, 48, 72},
    {"3.8.", 24, -1, 24, 32, 104, -1, -1, 1, 104, 112, 40, -1, 48, 72},
    {"3.9.", 24, -1, 24, 32, 104, -1, -1, 1, 104, 112, 40, -1, 48, 72},
    {"3.10.", 24, -1, 24, 32, 96, -1, -1, 2, 104, 112, 40, -1, 48, 72},
    {"3.11.", 56, 8, 48, 32, 56, -1, 68, 1, 112, 120, 72, 184, 48, 72},
    {"3.12.", 56, 0, 8, 0, 56, 70, -1, 1, 112, 120, 68, 192, 40, 56},
    {"3.13.", 72, -1, 8, 0, 56, 70, -1, 1, 112, 120, 68, 200, 40, 56},
    {"3.14.", 72, -1, 8, 0, 56, 74, -1, 1, 112, 120, 68, 208, 40, 56},
};
