! Makes datatypes for 14 s, and frees none.
program datatypes
  implicit none
  include 'mpif.h'
  integer :: lengths(64), offsets(64), made, error, i, step

  call MPI_Init(error)
  lengths = [(1 + mod(i, 3), i = 1, 64)]
  offsets = [(8 * i, i = 1, 64)]
  do step = 1, 14
    do i = 1, 3000
      call MPI_Type_indexed(64, lengths, offsets, MPI_DOUBLE_PRECISION, made, error)
    end do
    call MPI_Barrier(MPI_COMM_WORLD, error)
    call sleep(1)
  end do
  call MPI_Finalize(error)
end program
