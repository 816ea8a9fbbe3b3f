! Usage: solver [huge]. Fills a module array, a common block and a grid, or asks for far too much.
module solver
  implicit none
  real(8) :: table(5000000)
  real(8), allocatable :: grid(:), more(:)
contains
  subroutine new_grid(cells)
    integer(8), intent(in) :: cells
    allocate(grid(cells))
    grid = 1
  end subroutine

  subroutine enlarge(cells)
    integer(8), intent(in) :: cells
    allocate(more(cells))
    more = 1
  end subroutine
end module

program main
  use solver
  implicit none
  real(8) :: work(3000000)
  common /scratch/ work
  table = 2
  work = 3
  call new_grid(2000000_8)
  call sleep(2)
  if (command_argument_count() > 0) call enlarge(100000000_8)
  print *, sum(table) + sum(work) + sum(grid)
end program
